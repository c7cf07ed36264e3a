"""Components that methods share: standardisation, neighbours, optimisation and column subsets."""
