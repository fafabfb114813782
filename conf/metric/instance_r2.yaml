name: instance_r2
