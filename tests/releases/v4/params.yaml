method: cmbrl                     # sets each switch below that is left at auto
seed: 0                           # seeds the data and every phase
device: auto                      # auto takes CUDA when there is one
workers: 2                        # per-latent tests at a time; changes no result

# What to learn from
data:
  source: example.csv             # a table, image folder, .npz, benchmark or module:loader
  folder: null                    # a benchmark's or loader's files; null downloads the former
  setting: null                   # a benchmark's variant; see docs/datasets.md
  target: label                   # a table's column to predict
  positive: null                  # of two classes, the one that sensitivity is about
  domain: site                    # a table's column that names each row's domain
  group: null                     # a table's column whose rows stay together, such as a patient
  weight: null                    # a table's column with each row's weight
  time_ordered: false             # the domains are periods, in the order of their names
  period: auto                    # what a domain column of dates is cut into
  nuisance: []                    # what the model must not lean on: a column, a concept, a latent, or a CSV of images
  class_names: {}                 # what the photographs of each class show, in words
  drop: []                        # a table's columns to leave out
  categorical: []                 # a table's columns whose numbers are mere codes
  text: []                        # a table's columns of free text
  text_backbone: sentence-transformers/all-MiniLM-L6-v2  # a sentence encoder, or none for words alone
  keep: []                        # columns that stay in the model, whatever the tests say
  image_column: null              # a table's column of image paths
  test_domain: site-3             # the unseen domain, or several; null: a benchmark's own, or none
  task: auto                      # auto reads the labels
  rows: auto                      # training rows that a benchmark draws
  validation: 0.2                 # share of the training rows held out, up to 5,000 rows

# How image files become features
images:
  backbone: google/siglip-base-patch16-224  # a timm or transformers model, or none for pixels
  phrase_model: auto              # the SigLIP model that scores phrases, or none
  side: auto                      # pixels; auto is the backbone's own, or up to 32
  finetune_steps: 0               # 0 keeps the backbone frozen; DomainBed takes 5000
  finetune_batch_size: 32         # images per domain and step
  finetune_learning_rate: 5e-05   # Adam's rate for the backbone
  finetune_swad: false            # average the weights over the valley of held-out loss

# Phase I: the identifiable VAE
latent:
  encoder: auto                   # q(z|x), q(z|x,y,u), an image's edges, or the columns themselves
  prior: nonfactorized            # the family of p(z|y,u)
  identify: auto                  # turn the latents until p(z|y,u) is most likely
  size: auto                      # latents, before inactive ones go
  noise: auto                     # the decoder's sigma, for inputs of variance 1
  annealing: 1.0                  # sigma starts this many times as large
  smooth: false                   # SiLU and antithetic noise, to identify a few latents
  hidden: 256                     # width of the encoder and decoder
  steps: auto                     # optimiser steps
  batch_size: 128                 # rows per step
  learning_rate: 0.003            # peak rate of the encoder and decoder
  prior_learning_rate: auto       # peak rate of the prior

# Phase II: the Markov blanket
blanket:
  test: auto                      # entropy is Eq. 3 to 5; none keeps every latent
  search: auto                    # Algorithm 1, IAMB, or the label's parents by the PC algorithm
  level: 0.05                     # heldout: the false discovery rate
  min_effect: 0.003               # heldout: a learnt latent needs this share of the information on y
  lenient: true                   # held-out loss may widen the blanket, except in cmbrl-paper
  threshold: 0.003                # entropy: the paper's alpha, in nats
  max_rounds: 5                   # backward and forward rounds of Algorithm 1
  max_rows: 20000                 # rows that the tests use
  max_steps: 500                  # steps of the predictor behind the tests

# Phase III: the predictor
predictor:
  learner: auto                   # blend, network, boosting, linear, or package.module:Name
  options: {}                     # the learner's own settings, such as {max_depth: 4}
  objective: auto                 # the network's loss: erm, or a baseline's; see docs/baselines.md
  weight: auto                    # that baseline's main hyperparameter
  warm_up: auto                   # that baseline's warm-up, if it has one
  correction: auto                # search for shortcuts, and remove them
  check_level: 0.001              # level of the invariance check
  column_level: 0.01              # the level for a column that is already suspect
  jitter: auto                    # noise on the latents in training; auto: 0.4 for pixels
  blend: auto                     # another row's mean share in a row; auto: 0.1 for features
  hidden: 128                     # width of the two hidden layers
  folds: 4                        # cross-fitted predictors that are averaged
  refit: true                     # fit the final model on all labelled rows, the validation rows too
  max_steps: 5000                 # held-out loss stops training sooner
  batch_size: 128                 # rows per step
  learning_rate: 0.003            # AdamW's rate
  weight_decay: 0.1               # AdamW's decay

# The latents of a new input
inference:
  mode: auto                      # one encoder pass, or Eq. 7
  steps: 100                      # Eq. 7: optimiser steps
  learning_rate: 0.1              # Eq. 7: Adam's first rate
  blanket_penalty: 0.5            # Eq. 7: lambda 1
  spurious_penalty: 0.5           # Eq. 7: lambda 2

# What is measured beside the model; it changes no weight
evaluation:
  references: true                # compare with a constant, a linear model and boosting
  by: []                          # a table's columns whose subgroups are scored too
  phrases: []                     # your own phrases, to see if the model relies on them
  threshold: null                 # predict the positive class from this probability
  sensitivity: null               # or set the threshold for this
  specificity: null               # or for this
  adapt: false                    # also score after adapting to the unseen domain's inputs
  adapt_labels: 0                 # that adaptation also sees this many of its labels
  share_examples: false           # MLflow also gets training texts, images and notes
