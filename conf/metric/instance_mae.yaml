name: instance_mae
