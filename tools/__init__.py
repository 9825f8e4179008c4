"""Tools and environments, to read and edit. A config names any public function or class in this folder."""
