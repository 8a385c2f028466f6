from artifact_loader.demo import STARTER, run_demo

__all__ = ["STARTER", "run_demo"]
