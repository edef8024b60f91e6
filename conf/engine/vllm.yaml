# vLLM in this process: weightless, unless `model` names one.
name: vllm
model: null
