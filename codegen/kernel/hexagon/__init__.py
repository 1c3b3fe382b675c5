"""Register tiles on Hexagon, whose vector unit has no floats, masks or gathers."""
