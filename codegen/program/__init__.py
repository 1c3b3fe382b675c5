"""From a legalised module to an artifact: the VM program, its memory plan and its native code."""
