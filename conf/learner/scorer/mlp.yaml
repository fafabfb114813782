# @package learner
scorer: mlp
