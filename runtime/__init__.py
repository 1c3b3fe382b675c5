"""All that a deployed model needs: the artifact file, the loader and the VM."""
