import js from '@eslint/js';
import typescript from 'typescript-eslint';

export default typescript.config(
  { ignores: ['.venv', 'build', 'dist', 'dtf_lab', 'labextension/lib'] },
  js.configs.recommended,
  ...typescript.configs.strict
);
