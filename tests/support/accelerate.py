"""Accelerate keeps its settings for the whole process."""

from accelerate.state import AcceleratorState, GradientState


def forget_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
