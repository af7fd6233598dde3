"""Update rules, which turn gradients into steps."""
