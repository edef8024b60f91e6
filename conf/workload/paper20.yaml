# The paper's 20 mixes, an hour each. These are the defaults of `Workload`;
# `wakman compare --cfg` prints them all.
name: paper20
