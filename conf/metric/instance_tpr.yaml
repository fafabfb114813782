name: instance_tpr
