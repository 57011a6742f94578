"""Privacy metrics: attacks on the synthetic data. Every attack also runs against the holdout, as a control."""
