# `repeat=FOLDER` comes to this, with that run's `.hydra` among the folders of configs.
defaults: [command, config, _self_]
