"""The `combined` detector: texture and logit reaction features, classified by an SVM."""
