"""Runs our .pth file as an install would, also where the package is only on the path."""

import os
import site

import artifact_loader_startup as _startup

site.addpackage(os.path.dirname(_startup.__file__), "artifact_loader.pth", set())
