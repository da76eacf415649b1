# One target for each benchmark: `dvc repro benchmarks/dvc.yaml:run@table1`.
stages:
  run:
    foreach:
      - table1
      - irm
      - figure3
      - table2
      - table3
      - table3-small
      - table3-finetuned # needs a GPU
      - ablation
      - digits
      - real
      - real-peers
      - shortcuts
      - no-shortcut
      - small-images
      - learners
      - text
      - adapt-real
      - adapt-peers
      - adapt-planted
      - adapt-digits
      - adapt-celeba
      - intervals
      - run
      - recovery
      - "null"
      - scaling
    do:
      wdir: ..
      cmd: python -m benchmarks ${item} --data "${data}" && python -m benchmarks pages
      deps: [cmbrl, benchmarks/blanket, benchmarks/own_data, benchmarks/paper, benchmarks/lab.py]
      outs:
        # It persists, so that an interrupted benchmark goes on.
        - benchmarks/results/${item}.csv: { cache: false, persist: true }
