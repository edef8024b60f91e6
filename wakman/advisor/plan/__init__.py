"""`wakman plan`: how much load a replica carries, and how many replicas the traffic needs."""
