"""The middleware: holding, budget, deadlines, rendering and sending refusals, metrics."""
