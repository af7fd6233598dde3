"""Lightning modules, callbacks, processes and the cached stages that jobs share."""
