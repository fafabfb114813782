# @package learner
scorer: linear
