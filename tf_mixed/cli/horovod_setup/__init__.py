"""Builds, installs and tests Horovod. Unlike `tf_mixed.horovod`, it imports without Horovod."""
