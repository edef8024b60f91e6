"""Every use of Hydra and OmegaConf. Nothing outside this package imports either."""
