stages:
  adapt:
    wdir: ..
    cmd: cmbrl stage adapt
    deps:
      - outputs/stages/prepare
      - outputs/model
    params:
      - params.yaml:
    outs:
      - outputs/adapted/model
      - outputs/adapted/adaptation.json
      - outputs/adapted/.cmbrl-output.json
