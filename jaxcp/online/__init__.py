"""Online conformal prediction: `Online`, its states, its state file and the backtest loop."""
