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
      - text
      - adapt-real
      - adapt-peers
      - adapt-planted
      - adapt-digits
      - adapt-celeba
      - intervals
      - recovery
      - "null"
      - scaling
      - speed # needs an idle machine
    do:
      wdir: ..
      cmd: python -m benchmarks ${item} --data "${data}" && python -m benchmarks pages
      deps:
        - cmbrl
        - benchmarks/blanket
        - benchmarks/new_domain
        - benchmarks/own_data
        - benchmarks/paper
        - benchmarks/speed.py
      outs:
        # It persists, so that a benchmark that cannot start loses no rows.
        - benchmarks/results/${item}.csv: { cache: false, persist: true }
