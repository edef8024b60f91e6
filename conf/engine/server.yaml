# A running server. Give its address as engine.url.
name: server
