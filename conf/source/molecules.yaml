_target_: milgpu.data.extract_molecules
smiles: null # the columns, if they have no usual name
name: null
label: null
target: null
conformers: 5
energy_window: 10.0 # kcal/mol
rmsd: 0.5 # ångströms
descriptors: [shape, usrcat, autocorr3d, rdf] # also morse, whim
random_state: ${seed}
delimiter: null # how the input is written, if that is not found from its content
encoding: null
sheet: null
