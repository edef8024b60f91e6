"""The engines that serve a trace behind one interface: the simulator, vLLM and a server."""
