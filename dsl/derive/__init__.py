"""The derivative of one stage, as further stages."""
