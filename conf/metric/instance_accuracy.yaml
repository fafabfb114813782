name: instance_accuracy
