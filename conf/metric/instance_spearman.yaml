name: instance_spearman
