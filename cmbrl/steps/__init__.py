"""The one list of steps that the estimator, DVC, sweeps and benchmarks all run.

    prepare -> train_vae -> mi_tests -> verify -> train_predictor -> evaluate
               Phase I      Phase II              Phase III

Each step is a module whose `run` takes a `Job` and returns one dataclass, its product. Its `RECORD`
stores that. No step changes the product of an earlier one. `graph.STAGES` lists what each reads.
"""
