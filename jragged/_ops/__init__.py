"""The public ops, in a folder for each family. `methods` makes some of them methods of `Ragged`."""
