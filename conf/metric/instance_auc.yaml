name: instance_auc
