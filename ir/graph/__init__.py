"""The graph IR: functions over tensors, shapes, scalars and tuples."""
