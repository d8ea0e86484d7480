"""The tensors that an optimizer keeps: slots, counters and totals."""
