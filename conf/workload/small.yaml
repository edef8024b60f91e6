# Ten minutes of short requests, which a small model can serve on a CPU.
# A pool of about 2,048 tokens is under pressure from it.
name: small
mixes: [30-30-40]
seconds: 600
rate: 0.2
length_scale: 0.02
