"""How a rule, a pass or a target says no."""


class Refusal(Exception):
    """The work cannot be lowered or fused. The message is the reason that users read."""
