# Full attention in every layer, so one group of blocks. These are the schema's defaults.
{}
