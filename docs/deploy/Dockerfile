# This image has never been built or run. Build it from the root of this checkout:
#   docker build -f docs/deploy/Dockerfile -t vllm-wakman:0.36.0 .
FROM vllm/vllm-openai:v0.36.0

# Compiled code is kept for one kind of CPU, so this names a kind that every node has.
# On Arm, pass --build-arg CPU=generic.
ARG CPU=x86-64-v3
ENV NUMBA_CACHE_DIR=/opt/wakman/compiled \
    NUMBA_CPU_NAME=${CPU} \
    NUMBA_CPU_FEATURES=""

COPY . /opt/wakman/source
RUN pip install --no-cache-dir /opt/wakman/source && wakman warm

ENTRYPOINT ["wakman", "serve"]
