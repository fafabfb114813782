name: instance_f1
