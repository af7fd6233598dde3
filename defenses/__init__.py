"""Input defences, adversarial example detectors, and the decision rules for their scores."""
