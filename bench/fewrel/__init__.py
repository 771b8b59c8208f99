"""The accuracy of all five models on FewRel."""
