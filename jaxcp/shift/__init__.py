"""Distribution shift: drift tests, density ratio estimation and reweighting."""
