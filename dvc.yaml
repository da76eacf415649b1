stages:
  prepare:
    cmd: cmbrl stage prepare
    deps:
      - cmbrl/steps/prepare.py
      - cmbrl/concepts
      - cmbrl/datasets
      - cmbrl/errors.py
      - cmbrl/inputs
      - cmbrl/io
      - cmbrl/nn
      - cmbrl/params
      - cmbrl/shortcuts
      - cmbrl/steps/job.py
      - cmbrl/storage
      - cmbrl/utils
    params:
      - seed
      - device
      - data
      - images
      - evaluation.by
      - evaluation.phrases
    outs:
      - outputs/stages/prepare
  train_vae:
    cmd: cmbrl stage train_vae
    deps:
      - outputs/stages/prepare
      - cmbrl/steps/train_vae.py
      - cmbrl/errors.py
      - cmbrl/latent
      - cmbrl/nn
      - cmbrl/params
      - cmbrl/steps/job.py
      - cmbrl/storage
      - cmbrl/utils
    params:
      - method
      - seed
      - device
      - latent
    outs:
      - outputs/stages/train_vae
  mi_tests:
    cmd: cmbrl stage mi_tests
    deps:
      - outputs/stages/prepare
      - outputs/stages/train_vae
      - cmbrl/steps/mi_tests.py
      - cmbrl/blanket
      - cmbrl/errors.py
      - cmbrl/nn
      - cmbrl/params
      - cmbrl/steps/job.py
      - cmbrl/storage
      - cmbrl/utils
    params:
      - method
      - seed
      - device
      - blanket.test
      - blanket.search
      - blanket.max_rows
      - blanket.max_steps
    outs:
      - outputs/stages/mi_tests
  verify:
    cmd: cmbrl stage verify
    deps:
      - outputs/stages/prepare
      - outputs/stages/train_vae
      - outputs/stages/mi_tests
      - cmbrl/steps/verify.py
      - cmbrl/blanket
      - cmbrl/errors.py
      - cmbrl/nn
      - cmbrl/params
      - cmbrl/steps/job.py
      - cmbrl/storage
      - cmbrl/utils
    params:
      - seed
      - device
      - blanket.level
      - blanket.min_effect
      - blanket.lenient
      - blanket.threshold
      - blanket.max_rounds
    outs:
      - outputs/stages/verify
  train_predictor:
    cmd: cmbrl stage train_predictor
    deps:
      - outputs/stages/prepare
      - outputs/stages/train_vae
      - outputs/stages/mi_tests
      - outputs/stages/verify
      - cmbrl/steps/train_predictor.py
      - cmbrl/adaptation
      - cmbrl/errors.py
      - cmbrl/inputs
      - cmbrl/latent
      - cmbrl/learners
      - cmbrl/nn
      - cmbrl/params
      - cmbrl/predictor
      - cmbrl/shortcuts
      - cmbrl/steps/job.py
      - cmbrl/steps/latent_nuisances.py
      - cmbrl/storage
      - cmbrl/utils
    params:
      - method
      - seed
      - device
      - data.nuisance
      - blanket.lenient
      - predictor
    outs:
      - outputs/stages/train_predictor
  evaluate:
    cmd: cmbrl stage evaluate
    deps:
      - outputs/stages/prepare
      - outputs/stages/train_vae
      - outputs/stages/mi_tests
      - outputs/stages/verify
      - outputs/stages/train_predictor
      - cmbrl/steps/evaluate.py
      - cmbrl/adaptation
      - cmbrl/audit
      - cmbrl/concepts
      - cmbrl/errors.py
      - cmbrl/evaluation
      - cmbrl/latent
      - cmbrl/model
      - cmbrl/nn
      - cmbrl/params
      - cmbrl/predictor
      - cmbrl/report
      - cmbrl/steps/job.py
      - cmbrl/storage
      - cmbrl/utils
    params:
      - params.yaml:
    outs:
      - outputs/model
      - outputs/report.html
      - outputs/tests.csv
      - outputs/plots/vae.csv
      - outputs/plots/information.csv
      - outputs/plots/predictor.csv
      - outputs/.cmbrl-output.json
    metrics:
      - outputs/metrics.json
plots:
  - outputs/plots/vae.csv:
      x: step
      y: reconstruction
      title: 'Phase I: reconstruction loss (a table needs no VAE, and has none)'
  - outputs/plots/information.csv:
      template: scatter
      x: latent
      y: estimate
      title: 'Phase II: mutual information given the blanket, in nats'
  - outputs/plots/predictor.csv:
      x: step
      y: held_out_loss
      title: 'Phase III: held-out loss'
