name: sim
