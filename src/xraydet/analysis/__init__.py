"""Result files, reports, plots, dataset audits and heat maps."""
