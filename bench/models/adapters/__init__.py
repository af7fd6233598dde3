"""One module per kind of model. Each implements `bench.models.loading.Adapter`."""
