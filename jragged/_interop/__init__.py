"""Other libraries' ragged arrays, in and out. None of those libraries is imported until it is used."""
