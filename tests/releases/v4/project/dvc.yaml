stages:
  prepare:
    cmd: cmbrl stage prepare
    deps:
      - ${data.source}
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
