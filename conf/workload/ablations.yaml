# One mix, with one parameter at a time multiplied by each of these factors.
name: ablations
mixes: [30-30-40]
ablations:
  turns: [0.5, 2, 4]
  input_length: [0.25, 0.5, 2]
  gap: [0.25, 0.5, 2]
  services: [0.1, 0.3, 10]
