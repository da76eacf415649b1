# One target for each benchmark: `dvc repro benchmarks/dvc.yaml:run@table1`.
stages:
  run:
    foreach:
      - table1
      - irm
      - figure3
      - table2
      - celeba
      - table3
      - table3-small
      - table3-finetuned # needs a GPU
      - ablation
      - digits
      - real
      - real-peers
      - real-seeds
      - last-period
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
      - latents
      - latents-factors
      - latents-read
      - nuisance-faces
      - nuisance-reviews
      - nuisance-planted
      - natural-photographs
      - natural-texts
      - examine
      - false-alarms
      - recovery
      - "null"
      - scaling
      - speed # needs an idle machine
      - interfaces # and so does this
    do:
      wdir: ..
      cmd: python -m benchmarks ${item} --data "${data}" && python -m benchmarks pages
      deps:
        - cmbrl
        - benchmarks/blanket
        - benchmarks/concepts
        - benchmarks/interfaces.py
        - benchmarks/latents
        - benchmarks/new_domain
        - benchmarks/nuisance
        - benchmarks/own_data
        - benchmarks/paper
        - benchmarks/speed.py
      outs:
        # It persists, so that a benchmark that cannot start loses no rows.
        - benchmarks/results/${item}.csv: { cache: false, persist: true }
